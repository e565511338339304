# To open the metrics in a spreadsheet.
csv: {_target_: framework.trackers.CSV}
