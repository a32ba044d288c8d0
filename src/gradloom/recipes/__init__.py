"""The models and settings that each kind of data gets where nobody says otherwise."""
