"""MkDocs hooks that lay the site out like the repository, so that one link works in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
_LINK = re.compile(r"\[([^\]]*)\]\((?!https?:)([^)#]+)[^)]*\)")
_SHOWN_AS_THEY_ARE = (".md", ".jpg", ".png", ".svg")


def on_config(config: MkDocsConfig) -> None:
    """Make a section of the navigation from each row of the README's table of pages."""
    manual = (ROOT / "README.md").read_text(encoding="utf-8").partition("\n## Manual\n")[2]
    config.nav = [{"Overview": "README.md"}]
    for topic, links in re.findall(r"^\| (.+?) \| (\[.+) \|$", manual, re.MULTILINE):
        config.nav.append({topic: [{title: path} for title, path in _LINK.findall(links)]})


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Return the theme's files, the README, the pages of docs/, and all that they link to."""
    site = Files(file for file in files if file.src_dir != config.docs_dir)
    waiting = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    while waiting:
        path = waiting.pop()
        name = path.relative_to(ROOT).as_posix()
        if name in site.src_uris or not path.is_file():  # MkDocs reports the broken link
            continue
        # A browser would download a config or a source file. With this suffix, it shows the file.
        served = None if path.suffix in _SHOWN_AS_THEY_ARE else f"{name}.txt"
        site.append(File(name, str(ROOT), config.site_dir, True, dest_uri=served))
        if path.suffix == ".md":
            links = _LINK.findall(path.read_text(encoding="utf-8"))
            waiting += ((path.parent / target).resolve() for _, target in links)
    return site
