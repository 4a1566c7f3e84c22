if call('EXISTS', job.ledger) == 0 then return end
call('DEL', job.holder)
call('HSET', job.ledger, 'retries', retries)
call('ZADD', job.pending, whole(now_ms() + ms), job.id)
