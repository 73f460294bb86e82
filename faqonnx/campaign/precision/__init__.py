"""Campaigns that go on until the critical rate is known to a stated precision. docs/campaigns.md has the method."""
