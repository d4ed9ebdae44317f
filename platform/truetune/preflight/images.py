"""The checks of a job whose rows have images, and the caches of its frozen vision towers."""

from collections.abc import Mapping

from truetune.data.images.cache import ImageCache
from truetune.data.images.pixels import read_image
from truetune.data.index import SplitIndex
from truetune.data.randomness import digest
from truetune.data.strict_json import RowError
from truetune.errors import InputError
from truetune.job.schema import TEACHER, Split
from truetune.preflight.checked_data import RunImages
from truetune.preflight.inputs import Inputs
from truetune.preflight.model_info import ModelInfo
from truetune.storage.location import locate
from truetune.threads import in_order

CACHE = "image-cache"


def check_images(inputs: Inputs, info: ModelInfo, indexes: Mapping[Split, SplitIndex], longest: int) -> RunImages:
    """Raises if an image isn't the one that its row pins, or if the job can't train on images as it asks."""
    job = inputs.job
    paths = {image.sha256: image.path for index in indexes.values() for image, _ in index.images}
    if job.model.train_vision != "none" and not indexes["train"].images:
        raise InputError(
            "model.train_vision: no training row has an image, so those weights can't learn. Leave it out."
        )
    if not paths:
        return RunImages()
    for model in filter(None, (info, info.teacher)):
        if job.cluster.shard and (obstacle := model.obstacle(longest)):
            raise InputError(
                f"cluster.shard: a sharded model takes images only on the fast path, and this one can't, because "
                f"{obstacle.reason}. Set it to false."
            )
    for index in indexes.values():
        _check_pins(index)
    root = locate(job.data.cache).absolute() if job.data.cache else inputs.folder.path.parent / CACHE
    root.check_writable("data.cache")
    start = (job.model.config, job.train.seed) if job.model.from_scratch else None
    caches = {
        section: ImageCache(root, digest(inputs.identity[section], start, files.train_vision, files.processor_kwargs))
        for section, files in inputs.models.items()
        if files.train_vision != "all" and not (section == TEACHER and job.cached_teacher)
    }
    return RunImages(paths, caches)


def _check_pins(index: SplitIndex) -> None:
    """Reads each image again, since a cached token table says nothing of what has happened to its file."""

    def check(place: int) -> None:
        image, position = index.images[place]
        try:
            read_image(image.path, image.sha256)
        except RowError as error:
            raise error.at(index.where(position)) from None

    for _ in in_order(check, range(len(index.images))):
        pass
