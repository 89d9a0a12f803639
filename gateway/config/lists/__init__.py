"""Proxy lists, in the forms that vendors, public lists and spreadsheets produce. Start at `reader`."""
