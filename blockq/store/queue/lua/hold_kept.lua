if call('EXISTS', job.ledger) == 0 then return false end
if not takes and call('GET', job.holder) ~= holder then return false end
write_even_when_full()
call('SET', job.holder, holder)
if in_flight ~= '' then call('HSET', job.ledger, 'in_flight', in_flight) end
return true
