write_even_when_full()
local tenant = call('HGET', job.ledger, 'tenant')
if not tenant then  -- it was removed meanwhile, and this part may have come after the deleting
  if store ~= '' then call('HSET', job.removed, job.id, store) end
  return
end
local size = call('HSTRLEN', job.staged, name)
if size == 0 then return end
call('HSET', job.ledger, 'trouble', trouble)
if trouble == '' then
  call('HDEL', job.staged, name)
  call('HINCRBY', job.ledger, 'staged', whole(-size))
  call('HINCRBY', job.usage, 'staged:' .. tenant, whole(-size))
end
if call('EXISTS', job.staged) == 1 then
  call('ZADD', job.unmoved, whole(now_ms() + ms), job.id)
else
  call('ZREM', job.unmoved, job.id)
end
