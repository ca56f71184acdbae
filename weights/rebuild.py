"""Rebuilding any retained version as one file."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from russet.errors import UserError
from russet.files.atomic import atomic_write
from russet.weights import chain
from russet.weights.anchors import open_anchor, write_anchor
from russet.weights.chain import StoredObject
from russet.weights.deltas import Delta
from russet.weights.downloads import download
from russet.weights.planes import Bits, Digest, Mismatch


def rebuild(links: Sequence[StoredObject], version: int, url: Callable[[str], str], path: Path) -> None:
    steps = chain.route(links, None, version)
    if steps is None:
        kept = sorted({link.version for link in links})
        have = f"It has versions {kept[0]} to {kept[-1]}" if kept else "It has none yet"
        raise UserError(f"The store cannot give version {version}. {have}; weights.keep_anchors keeps more.")
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        files = [Path(scratch, str(index)) for index in range(len(steps))]
        for link, file in zip(steps, files, strict=True):
            download(url(link.key), file)
        tensors, deltas = open_anchor(files[0]), [Delta(file) for file in files[1:]]
        shapes, digest = {name: tensors[name].shape for name in sorted(tensors)}, Digest()
        for delta in deltas:
            delta.expect(len(shapes))

        def updated() -> Iterator[Bits]:
            for index, (name, shape) in enumerate(shapes.items()):
                bits = tensors[name].flatten()
                for delta in deltas:
                    delta.apply(index, bits)
                digest.add(name, shape, bits)
                yield bits

        with atomic_write(path) as out:
            write_anchor(out, shapes, updated(), steps[-1].digest)
            if digest.hex() != steps[-1].digest:
                raise Mismatch("the rebuilt weights do not match their digest")
