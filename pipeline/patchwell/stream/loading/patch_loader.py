"""From locations to finished samples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats
from patchwell.core.lazy import lazy_property
from patchwell.core.space.geometry import triple
from patchwell.stream.augmentation.augmenter import Augmenter
from patchwell.stream.augmentation.user_transform import Sample, UserTransform, stacked
from patchwell.stream.loading.buffer_pool import BufferPool
from patchwell.stream.loading.levels import flattened, nested, plain_key
from patchwell.stream.loading.patch_request import Batch, PatchRequest
from patchwell.stream.loading.precision import FLOAT32, rounded
from patchwell.stream.loading.views import Views
from patchwell.stream.normalisation.normaliser import Normaliser
from patchwell.stream.preprocessing import Preprocessing, preprocessing_of, with_voxel_size
from patchwell.stream.sampling.rng import SampleRng
from patchwell.stream.sampling.samplers import Locations, Placer
from patchwell.stream.selecting.selection import Selection
from patchwell.stream.targets.target import JoinedClasses
from patchwell.stream.targets.target_set import TargetSet

EXTRA_KEYS = ("matrix", "id", "weight", "rotation")


@dataclass(frozen=True, eq=False)
class PatchLoader:
    """Reads patches with their targets and labels, and augments them."""

    selection: Selection
    # None for whole items of several shapes.
    size: tuple[int, ...] | None
    normaliser: Normaliser
    augmenter: Augmenter
    channels_last: bool
    targets: TargetSet
    user_transform: UserTransform | None = None
    # Those of `EXTRA_KEYS` and of the kept columns that samples are to have.
    keys: tuple[str, ...] = ()
    views: Views | None = None
    image_dtype: np.dtype[Any] = FLOAT32
    # Set in a mix.
    joining: JoinedClasses | None = None

    @lazy_property
    def preprocessing(self) -> Preprocessing:
        """What a model that is trained on these patches must be given."""
        preprocessing = with_voxel_size(preprocessing_of(self.selection, self.size, self.normaliser), self.selection)
        if self.joining:
            preprocessing = replace(
                preprocessing,
                classes=self.joining.names,
                label_classes=self.joining.label_names,
                radii=self.joining.radii,
            )
        if self.augmenter.warping:
            preprocessing = replace(preprocessing, resized_crop=self.augmenter.warping.resized_crop)
        return replace(preprocessing, has_transform=self.user_transform is not None)

    def joined(self, classes: JoinedClasses) -> "PatchLoader":
        """The same samples, with the class ids of several datasets."""
        return replace(self, targets=self.targets.joined(classes), joining=classes)

    def batch(self, place: Placer, rng: SampleRng, buffers: BufferPool) -> Batch:
        """Make these samples, stacked."""
        if self.views:
            return self.views.batch_of(self._batch(*self.views.spread(place, rng), buffers))
        return self._batch(place, rng, buffers)

    def samples(self, place: Placer, rng: SampleRng, buffers: BufferPool) -> list[Sample]:
        """Make these samples, each on its own."""
        if self.views:
            return self.views.samples_of(self._samples(*self.views.spread(place, rng), buffers)[0])
        return self._samples(place, rng, buffers)[0]

    def _batch(self, place: Placer, rng: SampleRng, buffers: BufferPool) -> Batch:
        if not self.user_transform:
            return self._finished(place, rng, buffers)
        samples, valid = self._samples(place, rng, buffers)
        batch = stacked(samples)
        if valid:
            batch["valid"] = np.concatenate(valid)
        return batch

    def _samples(self, place: Placer, rng: SampleRng, buffers: BufferPool) -> tuple[list[Sample], list[NDArray[Any]]]:
        """The samples, and in pieces which of them are valid, if the sampler says."""
        groups = [rng]
        if self.size is None:  # They differ in shape, so each is read alone.
            groups = [rng.take(slice(index, index + 1)) for index in range(len(rng.samples))]
        samples = []
        valid = []
        for group in groups:
            if self.user_transform:  # It always sees float32, with the channels first.
                batch = self._mixed(place, group, buffers, channels_last=False)
            else:
                batch = self._finished(place, group, buffers)
            if "valid" in batch:
                valid.append(batch.pop("valid"))
            samples += [self._sample(batch, index, group) for index in range(len(group.samples))]
        return samples, valid

    def _sample(self, batch: Batch, index: int, rng: SampleRng) -> Sample:
        sample: Sample = {key: column[index] for key, column in batch.items()}
        sample["item"] = int(sample["item"])
        for key in self.keys:
            if isinstance(sample.get(key), np.str_):
                sample[key] = str(sample[key])
        if not self.user_transform:
            return sample
        listed = {plain_key(key) for key in sample} - sample.keys()
        transformed = self.user_transform(nested(sample), rng.generator(index))
        sample = self._in_layout(flattened(transformed, listed))
        sample["image"] = rounded(sample["image"], self.image_dtype)
        return sample

    def _finished(self, place: Placer, rng: SampleRng, buffers: BufferPool) -> Batch:
        """The batch of a loader that has no `transform`."""
        batch = self._mixed(place, rng, buffers, self.channels_last)
        batch["image"] = rounded(batch["image"], self.image_dtype, buffers)
        return batch

    def _mixed(self, place: Placer, rng: SampleRng, buffers: BufferPool, channels_last: bool) -> Batch:
        mixup = self.augmenter.mixup
        if not mixup:
            return self._read(place(rng), rng, buffers, channels_last)
        both = replace(rng, samples=mixup.with_partners(rng.samples))
        batch = self._read(place(both), both, buffers, channels_last)
        weight_keys = self.targets.weight_keys
        keys = [key for key in ("image", *self.targets.grid_keys) if key in batch and key not in weight_keys]
        mixup.apply([batch[key] for key in keys], [batch[key] for key in weight_keys], batch.get("label"), both)
        if np.array_equal(both.samples, rng.samples):
            return batch
        wanted = np.searchsorted(both.samples, rng.samples)
        return {key: column[wanted] for key, column in batch.items()}

    def _read(self, locations: Locations, rng: SampleRng, buffers: BufferPool, channels_last: bool) -> Batch:
        version = self.selection.version
        request = self._request(locations, rng, buffers, channels_last)
        batch = self._arrays(request, rng)
        if locations.particles:
            classes = locations.particles.classes
            batch["label"] = self.joining.ids[classes] if self.joining else classes
            batch["particle"] = locations.particles.numbers
        elif version.labels is not None:
            batch["label"] = self._as_labels(version.labels[request.rows])
        elif version.label_vectors:
            names = self.joining.vector_names if self.joining else version.label_vectors.names
            vectors = version.label_vectors.take(request.rows).under(names, lacking_are_unknown=True)
            batch["label"] = vectors.dense(np.arange(len(request.rows)))
        batch["item"] = locations.items
        batch["origin"] = locations.origins
        if "matrix" in self.keys:
            axes = slice(3 - self.selection.ndim, None)
            batch["matrix"] = np.ascontiguousarray(request.to_item[:, axes, axes])
        if "id" in self.keys:
            batch["id"] = np.array([version.ids[row] for row in request.rows.tolist()])
        if "rotation" in self.keys and locations.particles and locations.particles.rotations is not None:
            batch["rotation"] = (request.from_item_axes @ locations.particles.rotations).astype(np.float32)
        for key in self.keys:
            if key not in EXTRA_KEYS:
                values = version.item_columns[key][request.rows]
                batch[key] = values.astype(str if values.dtype == object else np.float32)
        if locations.valid is not None:
            batch["valid"] = locations.valid
        return batch

    def _request(self, locations: Locations, rng: SampleRng, buffers: BufferPool, channels_last: bool) -> PatchRequest:
        size = self.size or tuple(self.selection.shapes_of(locations.items[:1])[0].tolist())
        orienting = self.augmenter.orienting
        warping = self.augmenter.warping
        warps = warping.draw(rng, locations, triple(size)) if warping else []
        return PatchRequest(
            selection=self.selection,
            items=locations.items,
            origins=locations.origins,
            size=size,
            to_patch=orienting.draw(rng, triple(size)) if orienting else None,
            channels_last=channels_last,
            buffers=buffers,
            warps=warps if any(warps) else None,
            shares=locations.shares_of(size) if self.targets.has_weight else None,
        )

    def _arrays(self, request: PatchRequest, rng: SampleRng) -> Batch:
        """The image and the targets."""
        intensity = self.augmenter.intensity
        context = self.selection.context
        # These need each channel in one piece.
        if request.channels_last and (intensity or context is not None or not self.targets.is_plain):
            arrays = self._arrays(replace(request, channels_last=False), rng)
            for key in self._keys_with_space:
                if arrays[key].ndim == self.selection.sample_ndim + 2:
                    arrays[key] = _with_channels_last(arrays[key], key, request.buffers)
            return arrays

        for_image = request.with_context(context) if context else request
        image = self._image(for_image)
        arrays = {"image": image} | self.targets.make(request)
        if self.augmenter.pair_swap:
            self.augmenter.pair_swap.apply(image, arrays["target"], rng)
        if intensity:
            intensity.apply(image, for_image, rng)
        if context is not None:
            arrays["image"] = image.reshape(len(image), -1, *image.shape[-2:])
            arrays |= {key: arrays[key].squeeze(-3) for key in self.targets.grid_keys}
        return arrays

    def _image(self, request: PatchRequest) -> NDArray[Any]:
        """The image as it is read. The reader itself rounds it, unless something is still to be done to its values."""
        places = request.places(self.selection.version.images)
        if self.image_dtype == FLOAT32:
            return request.values("image", places, self.normaliser)
        augmenter = self.augmenter
        is_changed = augmenter.intensity or augmenter.mixup or augmenter.pair_swap or self.user_transform
        if is_changed or self.normaliser.needs_finishing or not all(part.all_finite[row] for part, row in places):
            return request.values("unrounded image", places, self.normaliser)
        return request.values("image", places, self.normaliser, dtype=self.image_dtype)

    @property
    def _keys_with_space(self) -> list[str]:
        """Those whose arrays have the patch's axes."""
        return ["image", *self.targets.grid_keys]

    def _as_labels(self, stored: Floats) -> NDArray[Any]:
        """Class ids, with -1 for none, or numbers to regress on."""
        if not self.selection.version.label_classes:
            return stored.astype(np.float32)
        labels = np.where(np.isnan(stored), -1, stored).astype(np.int64)
        return np.append(self.joining.label_ids, -1)[labels] if self.joining else labels

    def _in_layout(self, sample: Sample) -> Sample:
        """Move the channels of a transformed sample to where they were asked for."""
        if not self.channels_last:
            return sample
        for key in self._keys_with_space:
            if np.ndim(sample.get(key, 0)) == self.selection.sample_ndim + 1:
                sample[key] = np.ascontiguousarray(np.moveaxis(sample[key], 0, -1))
        return sample


def _with_channels_last(array: NDArray[Any], key: str, buffers: BufferPool) -> NDArray[Any]:
    """A batch's array with its second axis last, and contiguous. A lone channel needs no copy."""
    moved = np.moveaxis(array, 1, -1)
    if moved.flags.c_contiguous:
        return moved
    copy = buffers.take(f"channels-last {key}", moved.shape, moved.dtype)
    copy[...] = moved
    return copy
