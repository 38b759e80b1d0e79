"""MkDocs hooks that add the pages at the top of the repository to the site, so that their links are checked too."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
NAMES_IN_SITE = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, name_in_site in NAMES_IN_SITE.items():
        # In the site, these pages lie beside those of docs/.
        text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name_in_site, content=text))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    for name, name_in_site in NAMES_IN_SITE.items():
        markdown = markdown.replace(f"](../{name}", f"]({name_in_site}")
    return markdown
