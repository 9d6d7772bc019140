"""A stand-in for gs:// under the scheme fake://, which keeps its objects in a local folder.

Like a bucket it has no folders, appending or renaming, and an object appears whole when it is
closed. Orbax has a client of its own, so it is sent to the folder behind.
"""

import io
import os
import uuid
from pathlib import Path

import fsspec
import upath.registry
from upath.implementations.cloud import CloudPath

from llm import files
from llm.checkpoint import arrays


def behind(path):
    return Path(os.environ["FAKE_BUCKETS"], Bucket._strip_protocol(str(path)))


class Upload(io.BytesIO):
    def __init__(self, target, exclusive):
        super().__init__()
        self.target, self.publish = target, os.link if exclusive else os.replace

    def close(self):
        if not self.closed:
            draft, content = behind(uuid.uuid4().hex), self.getvalue()
            super().close()
            draft.write_bytes(content)
            self.target.parent.mkdir(parents=True, exist_ok=True)
            try:
                self.publish(draft, self.target)
            finally:
                draft.unlink(missing_ok=True)


class Bucket(fsspec.AbstractFileSystem):
    protocol = "fake"

    def info(self, path, **_):
        name, file = self._strip_protocol(path), behind(path)
        if file.is_file():
            status = file.stat()
            return {"name": name, "type": "file", "size": status.st_size, "at": status.st_mtime_ns}
        if any(names for *_, names in os.walk(file)):
            return {"name": name, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **_):
        if (own := self.info(path))["type"] == "file":
            found = [own]
        else:
            names = (f"{own['name']}/{name}" for name in os.listdir(behind(path)))
            found = [self.info(name) for name in names if self.exists(name)]
        return found if detail else [each["name"] for each in found]

    def _open(self, path, mode="rb", **_):
        if mode == "rb":
            return io.BytesIO(behind(path).read_bytes())
        assert mode in ("wb", "xb")
        return Upload(behind(path), mode == "xb")

    def cp_file(self, source, target, **_):
        self.pipe_file(target, self.cat_file(source))

    def rm_file(self, path):
        behind(path).unlink()
        for folder in behind(path).parents:
            if any(folder.iterdir()) or folder == behind(""):
                break
            folder.rmdir()

    def mkdir(self, *_, **__):
        raise AssertionError("this could create a bucket")

    makedirs = mkdir


class BucketPath(CloudPath):
    pass


def install(set_attribute=setattr):
    fsspec.register_implementation("fake", Bucket, clobber=True)
    upath.registry.register_implementation("fake", BucketPath, clobber=True)
    address = arrays.address
    set_attribute(files, "BUCKET_SCHEMES", ["fake"])
    set_attribute(arrays, "address", lambda p: address(behind(p) if files.is_remote(p) else p))
