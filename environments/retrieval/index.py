"""A BM25 index on disk: building one, and searching it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Protocol

import orjson
import tantivy
import xxhash
from pydantic import BaseModel

from russet.errors import UserError, brief

MANIFEST = "russet-index.json"
WRITER_BYTES = 128 << 20
MOST_TERMS = 32
LONGEST_QUERY = 2000


class Passage(BaseModel):
    id: str
    title: str = ""
    text: str


class Retriever(Protocol):
    digest: str

    def search(self, query: str, count: int) -> list[Passage]: ...


class Manifest(BaseModel):
    format: Literal[1] = 1
    passages: int
    files: list[str]
    digest: str
    """Of the files. Two builds of one corpus differ in it, since they may order equal scores differently."""


def bounded(query: str) -> str:
    """As much of a query as is searched for, as valid Unicode."""
    return query[:LONGEST_QUERY].encode(errors="replace").decode()


def _analyzer() -> tantivy.TextAnalyzer:
    builder, kinds = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple()), tantivy.Filter
    for step in (kinds.remove_long(60), kinds.lowercase(), kinds.ascii_fold(), kinds.stopword("english")):
        builder = builder.filter(step)
    return builder.filter(kinds.stemmer("english")).build()


def build_index(passages: Iterable[Passage], folder: Path) -> Manifest:
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("words", tokenizer_name="words", index_option="freq")
    schema.add_bytes_field("passage", stored=True)
    index = tantivy.Index(schema.build(), str(folder))
    index.register_tokenizer("words", _analyzer())
    writer, count = index.writer(WRITER_BYTES, 1), 0
    try:
        for passage in passages:
            document = tantivy.Document()
            document.add_text("words", f"{passage.title} {passage.text}")
            document.add_bytes("passage", orjson.dumps([passage.id, passage.title, passage.text]))
            writer.add_document(document)
            count += 1
        writer.commit()
        writer.wait_merging_threads()
    except ValueError as error:
        raise UserError(f"The index could not be written: {brief(error)}. Check the disk's free space.") from error
    files = sorted(path.name for path in folder.glob("[!.]*"))
    manifest = Manifest(passages=count, files=files, digest=digest_of(folder, files))
    (folder / MANIFEST).write_text(manifest.model_dump_json())
    return manifest


def digest_of(folder: Path, files: Iterable[str]) -> str:
    digest = xxhash.xxh3_128()
    for name in files:
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()


def read_manifest(folder: Path) -> Manifest:
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"{folder} is not an index ({brief(error)}). Make one with: russet index CORPUS --out {folder}"
        ) from error


class Index:
    def __init__(self, folder: Path) -> None:
        self.digest = read_manifest(folder).digest
        try:
            index = tantivy.Index.open(str(folder))
            index.config_reader("manual")
            self._schema, self._searcher = index.schema, index.searcher()
        except ValueError as error:
            raise UserError(f"The index {folder} cannot be opened: {brief(error)}. Build it again.") from error

    def search(self, query: str, count: int) -> list[Passage]:
        # The query is cut into words and never parsed, so no character in it is syntax.
        words = list(dict.fromkeys(_analyzer().analyze(bounded(query))))[:MOST_TERMS]
        terms = [
            (tantivy.Occur.Should, tantivy.Query.term_query(self._schema, "words", word, "freq")) for word in words
        ]
        hits = self._searcher.search(tantivy.Query.boolean_query(terms), count, count=False).hits if terms else []
        found = (orjson.loads(self._searcher.doc(address)["passage"][0]) for _, address in hits)
        return [Passage(id=number, title=title, text=text) for number, title, text in found]
