#include "output_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "messages.h"

static bool cannot_write(const output_file *file) {
    return FAIL("cannot write --output_path '%s': %s", file->path, strerror(errno));
}

bool open_output(const char *path, output_file *out) {
    struct stat status;
    *out = (output_file){.path = path};
    if (!path) {
        return true;
    }
    signal(SIGXFSZ, SIG_IGN);  // A limit on the file's size is then an error that can be undone, like a full disk.
    out->descriptor = open(path, O_WRONLY | O_CREAT | O_APPEND, 0666);
    if (out->descriptor < 0 || fstat(out->descriptor, &status) != 0) {
        return cannot_write(out);
    }
    out->holds_old = S_ISREG(status.st_mode) && status.st_size > 0;
    return true;
}

static bool append_whole(int descriptor, const char *text, size_t length) {
    off_t end = lseek(descriptor, 0, SEEK_END);
    while (length) {
        ssize_t written = write(descriptor, text, length);
        if (written < 0) {
            int reason = errno;
            if (end < 0 || ftruncate(descriptor, end) == 0) {
                errno = reason;
            }
            return false;
        }
        text += written;
        length -= (size_t)written;
    }
    return true;
}

/// Writes a new file beside the old one and renames it, so that a kill at any moment leaves one or the other.
static bool replace_by_renaming(output_file *file, const char *text, size_t length) {
    char target[PATH_MAX];
    char draft[PATH_MAX + sizeof ".XXXXXX"];
    struct stat old;
    if (!realpath(file->path, target) || fstat(file->descriptor, &old) != 0) {
        return false;
    }
    snprintf(draft, sizeof draft, "%s.XXXXXX", target);
    int descriptor = mkstemp(draft);
    if (descriptor < 0) {
        return false;
    }
    bool good = fchown(descriptor, old.st_uid, old.st_gid) == 0 && fchmod(descriptor, old.st_mode & 0777) == 0 &&
                append_whole(descriptor, text, length) && fsync(descriptor) == 0 && rename(draft, target) == 0;
    if (!good) {
        unlink(draft);
    }
    close(good ? file->descriptor : descriptor);
    file->descriptor = good ? descriptor : file->descriptor;
    return good;
}

/// For a file that is another user's, is mounted on its own, or lies in a read-only folder. The first copy of the
/// text proves that there is room for it.
static bool replace_in_place(int descriptor, const char *text, size_t length) {
    return append_whole(descriptor, text, length) && ftruncate(descriptor, 0) == 0 &&
           append_whole(descriptor, text, length);
}

bool write_output(output_file *file, const char *text, size_t length) {
    bool good = file->holds_old
                    ? replace_by_renaming(file, text, length) || replace_in_place(file->descriptor, text, length)
                    : append_whole(file->descriptor, text, length);
    if (!good) {
        return cannot_write(file);
    }
    file->holds_old = false;
    file->started = true;
    return true;
}

bool close_output(output_file *file) {
    return !file->path || close(file->descriptor) == 0 || cannot_write(file);
}
