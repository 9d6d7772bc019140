"""Writes the demo's corpus from text that every Python has: its help topics and its library."""

import json
import sys
import sysconfig
import tokenize
from pathlib import Path
from pydoc_data.topics import topics


def write(path: Path, texts: list[str]) -> None:
    content = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    if not path.exists() or path.read_text() != content:  # an untouched file keeps its tokens
        path.write_text(content)


def main(folder: Path) -> None:
    modules = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            modules.append(file.read())
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "help.jsonl", sorted(set(topics.values())))
    write(folder / "code.jsonl", [text for n, text in enumerate(modules) if n % 20])
    write(folder / "valid.jsonl", modules[::20])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
