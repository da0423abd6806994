"""The ways in which tar and zip files may be compressed."""

import lzma
import struct
import sys
import zipfile
import zlib

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
COMPRESSED_MAGICS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
ZIP_METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
DAMAGE_ERRORS: tuple[type[Exception], ...] = (zlib.error, lzma.LZMAError, struct.error, EOFError, OSError, ValueError)

if sys.version_info >= (3, 14):  # `make gpu-check` runs on an older Python
    from compression.zstd import ZstdError

    ZIP_METHODS.append(zipfile.ZIP_ZSTANDARD)
    DAMAGE_ERRORS += (ZstdError,)
