from hashlib import sha256

from helpers import ROOT

DIGESTS = {"format-1": "2358192645d5395f", "format-2": "8fe4bd581dab859d"}


def digest_of(folder):
    return sha256(b"".join(path.name.encode() + path.read_bytes() for path in sorted(folder.iterdir()))).hexdigest()[
        :16
    ]


def test_the_logs_of_a_released_format_stay_as_they_were_written():
    found = {folder.name: digest_of(folder) for folder in (ROOT / "tests/logs").glob("format-*")}
    assert found == DIGESTS, "restore the files; a new format adds a folder, and its digest here"
