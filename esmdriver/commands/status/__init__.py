"""`status`: where a run, a campaign or a training stands, or each of those in a folder."""
