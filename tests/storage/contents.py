"""A record of a folder, to show that a write left it alone."""


def contents_of(folder):
    """The bytes of each file and the target of each link, by relative path."""
    return {
        path.relative_to(folder).as_posix(): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }
