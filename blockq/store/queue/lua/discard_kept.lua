call('ZREM', job.pending, job.id)  -- first, as a full server then takes the writes below
local ledger = call('HMGET', job.ledger, 'tenant', 'store', 'stored', 'staged', 'in_flight')
if not ledger[1] then return '' end
for name, amount in pairs({stored = ledger[3], staged = ledger[4] or 0, jobs = 1}) do
  local field = name .. ':' .. ledger[1]
  if call('HINCRBY', job.usage, field, whole(0 - tonumber(amount))) <= 0 then
    call('HDEL', job.usage, field)
  end
end
if ledger[2] then call('HSET', job.removed, job.id, ledger[2]) end
call('ZREM', job.unmoved, job.id)
call('UNLINK', job.ledger, job.staged, job.open, job.holder)
return ledger[5]
