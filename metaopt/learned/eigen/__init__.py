"""The architecture `eigen`, which is that of `pretrained@1`. Its steps never change."""
