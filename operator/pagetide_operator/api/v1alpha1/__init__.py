"""pagetide.io/v1alpha1."""
