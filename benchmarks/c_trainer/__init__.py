"""The C trainer beside Python's."""
