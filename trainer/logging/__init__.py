"""The history of a run's steps, and the loggers that receive it."""
