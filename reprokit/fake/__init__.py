"""The fake stage: each op on real tensors and on fake copies of them. All of this runs in workers."""
