"""From the places of a batch's patches to its arrays.

`options` sets up a `patch_loader`. That makes a batch through the `patch_request` which its image and targets share,
and `warped_reading` where a patch is interpolated. `patch_boxes` is the request's geometry. `buffer_pool` lends the
memory, and `prefetching` works ahead on threads. `views` stacks several augmentations of a place, `levels` lists a
target's strides, and `precision` rounds images to half types.
"""
