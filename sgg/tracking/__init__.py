"""Following objects through a video, and smoothing their boxes, labels and relations."""
