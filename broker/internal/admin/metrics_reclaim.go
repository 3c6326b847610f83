package admin

func collectReclaiming(srv *Server, out sink) {
	totals := srv.Reclaim.Totals()
	emit(out, "early_rolls_total", "Ledgers sealed early so that their removed messages can go.", totals.EarlyRolls)
	emit(out, "rewrites_total", "Runs of ledgers that were rewritten or merged.", totals.Rewrites)
	emit(out, "rewrite_failures_total", "Rewrites and measurements that failed, and are tried again.", totals.Failures)
	emit(out, "rewrite_copied_bytes_total", "Bytes that rewrites copied, for one replica.", totals.CopiedBytes)
	emit(out, "rewrite_freed_bytes_total", "Bytes that rewrites freed, for one replica.", totals.FreedBytes)
	emit(out, "rewrite_measured_bytes_total", "Bytes read to learn how much of a ledger is live.", totals.MeasuredBytes)
}
