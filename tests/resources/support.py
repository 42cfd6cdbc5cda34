from natter.resources.library import ResourceLibrary
from natter.resources.settings import ResourceSettings
from natter.tools.catalogue import Catalogue
from natter.tools.settings import ToolSettings


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def skill(description="Does a thing", body="Do it well.", more=""):
    return f"---\ndescription: {description}\n{more}\n---\n{body}\n"


def mount_config_map(folder, files, version="..2026_01_01"):
    """Lays the files out as the kubelet does, or updates them."""
    put(folder / version, files)
    (folder / "..data_tmp").symlink_to(version)
    (folder / "..data_tmp").replace(folder / "..data")
    for top in {name.split("/")[0] for name in files}:
        if not (folder / top).is_symlink():
            (folder / top).symlink_to(f"..data/{top}")
    return folder


def open_shelf(skills=(), templates=(), **tools):
    """The shelf, and the catalogue that it puts its tool in."""
    catalogue = Catalogue(ToolSettings(**tools))
    settings = ResourceSettings(skills=tuple(map(str, skills)), templates=tuple(map(str, templates)))
    return ResourceLibrary(settings, catalogue, 50_000), catalogue
