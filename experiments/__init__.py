"""Programs that measure jaxlogit. They are not part of the installed package."""
