"""A MkDocs hook: each file or folder outside docs/ that a page links to becomes a page too.

So one relative link, such as `../metaopt/base.py`, works on a repository host and in the site.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
_LANGUAGES = {".py": "python", ".toml": "toml", ".yml": "yaml", ".sbatch": "bash"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    paths = [DOCS / file.src_uri for file in files.documentation_pages()]
    for path in paths:  # the list grows as links are followed
        text, linked = _relink(path)
        paths += sorted(linked - set(paths))
        if file := files.get_file_from_path(_uri(path)):
            file.content_string = text
        else:
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _uri(path), content=text, inclusion=hidden))
    return files


def _uri(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix()}.md"


def _relink(path: Path) -> tuple[str, set[Path]]:
    """The page for `path`, and the places outside docs/ that it links to."""
    linked = set()

    def in_site(link: re.Match[str]) -> str:
        target = (path.parent / link[0]).resolve()
        if not target.exists():  # MkDocs reports it
            return link[0]
        if not target.is_relative_to(DOCS):
            linked.add(target)
        return os.path.relpath(_uri(target), Path(_uri(path)).parent)

    return _RELATIVE_LINK.sub(in_site, _markdown(path)), linked


def _markdown(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    heading = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        names = sorted(child.name for child in path.iterdir() if child.suffix in _LANGUAGES)
        return heading + "\n".join(f"- [`{name}`]({path.name}/{name})" for name in names)
    return f"{heading}`````{_LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}\n`````"
