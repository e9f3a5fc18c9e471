"""What each target and engine needs beyond the operators' own forms."""
