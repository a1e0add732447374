"""Install spaCy's en_core_web_sm into this Python, from conda-forge's build of it."""

import hashlib
import io
import sysconfig
import tarfile
import urllib.request
import zipfile

PACKAGE = "spacy-model-en_core_web_sm-3.8.0-pyhd8ed1ab_0"
SHA256 = "27649bd0e680285e186c71d8e3e7ac393a6ead2b857b5fb45e391579280e4121"

with urllib.request.urlopen(f"https://conda.anaconda.org/conda-forge/noarch/{PACKAGE}.conda") as r:
    content = r.read()
if hashlib.sha256(content).hexdigest() != SHA256:
    raise SystemExit(f"The download of {PACKAGE} is damaged. Try again.")
packed = zipfile.ZipFile(io.BytesIO(content)).read(f"pkg-{PACKAGE}.tar.zst")
with tarfile.open(fileobj=io.BytesIO(packed), mode="r:zst") as archive:
    for member in archive:
        if member.name.startswith("site-packages/"):
            member.name = member.name.removeprefix("site-packages/")
            archive.extract(member, sysconfig.get_path("purelib"))
