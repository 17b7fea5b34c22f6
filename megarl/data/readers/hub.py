"""Opens a Hugging Face data set: by name, from `save_to_disk`, or from a folder laid out as on the hub."""

from typing import Any

from megarl.config.data import Source
from megarl.config.packaged import data_path
from megarl.errors import UserError
from megarl.platform.hub_timeout import cap_hub_timeout


def open_data_set(source: Source, usual_splits: tuple[str, ...]) -> Any:
    """Without a split in `source`, takes the first of `usual_splits` that there is, or the only one."""
    what = f"There is no file {source.path}. As a data set on the hub" if source.is_hub_name else source.path
    try:
        import datasets
    except ImportError:
        raise UserError(f"{what}: reading it needs `pip install 'megarl[datasets]'`.") from None
    datasets.disable_progress_bars()
    cap_hub_timeout()
    folder = data_path(source.path)
    if (is_one_split := (folder / "state.json").exists()) and source.split:
        raise UserError(f"{source.path} was saved with no splits, so leave out `split`.")
    try:
        if is_one_split or (folder / "dataset_dict.json").exists():
            found = datasets.load_from_disk(folder)
        else:
            found = datasets.load_dataset(str(folder), source.config, split=source.split)
    except Exception as error:  # it raises a dozen unrelated kinds, from the network and from each format
        raise UserError(f"{what}: {error} {error.__cause__ or ''}".strip()) from None
    if isinstance(found, datasets.Dataset):
        return found
    wanted = [source.split] if source.split else [*usual_splits, *(found if len(found) == 1 else ())]
    if split := next((each for each in wanted if each in found), None):
        return found[split]
    raise UserError(
        f"{source.path} has the splits {', '.join(found)}. Name one, as in "
        f"{{path: {source.path}, split: {next(iter(found))}}}."
    )
