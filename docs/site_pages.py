"""MkDocs hooks that bring the README, the changelog and the examples into the site.

Pages link to those files by their place in the repository, so that they read well without the site.
"""

import pathlib
import re

from mkdocs.structure.files import File

CHECKOUT = pathlib.Path(__file__).parents[1]
PAGE_OF = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
PAGE_OF |= {f"examples/{it.name}": f"examples/{it.stem}.md" for it in sorted(CHECKOUT.glob("examples/*.py"))}


def on_files(files, config):
    for source, page in PAGE_OF.items():
        text = (CHECKOUT / source).read_text(encoding="utf-8")
        if source.endswith(".py"):
            text = f"# {source}\n\n````python\n{text}````\n"
        if page != "index.md":  # a search should find the pages that explain first
            text = f"---\nsearch: {{boost: 0.2}}\n---\n{text}"
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri in PAGE_OF.values():  # these lie one folder higher in the repository
        markdown = re.sub(r"\]\((?!\w+:|#)", "](../", markdown).replace("](../docs/", "](")
    for source, target in PAGE_OF.items():
        markdown = re.sub(rf"(\]\([./]*?)\.\./{re.escape(source)}", rf"\1{target}", markdown)
    return markdown
