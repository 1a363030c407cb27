"""The mutation campaign, which scripts/mutation-campaign runs."""
