"""A `Trainer`'s options: EMA, schedules, validation, pretrained weights and spike detection."""
