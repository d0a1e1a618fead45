"""`scalemm.testing`, under the path `flashinfer.testing.utils`."""

from scalemm.testing import *  # noqa: F403
