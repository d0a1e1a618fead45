"""Points a call's arguments at copies of its buffers. Needs no torch."""


def relocated(args, moves):
    """The bytes of an arguments struct, with each address that is a key of `moves` replaced by its value.

    Every field of such a struct is a 64-bit word, and no size is as large as an address.
    """
    words = memoryview(bytearray(args)).cast("Q")
    for index, word in enumerate(words):
        words[index] = moves.get(word, word) if word else 0
    return words.tobytes()
