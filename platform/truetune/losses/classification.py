"""Classification: the cross-entropy of a head over the labels, which reads the prompt's last token."""

from truetune.losses.cross_entropy import CrossEntropy


class Classification(CrossEntropy):
    """An example's one target is its label's number, so this is cross-entropy with another head."""
