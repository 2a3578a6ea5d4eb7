"""Rows that lie on an accelerator, on several devices, or in several processes."""
