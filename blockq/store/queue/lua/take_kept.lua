local due, now = call('ZSCORE', job.unmoved, job.id), now_ms()
if not due or tonumber(due) > now then return {} end
local store = call('HGET', job.ledger, 'store')
local is_ours = not store
for _, own in ipairs(stores) do is_ours = is_ours or own == store end
if not is_ours then return {} end

write_even_when_full()
local name = call('HKEYS', job.staged)[1]
if not name then
  call('ZREM', job.unmoved, job.id)
  return {}
end
if not store and stores[1] then
  call('HSET', job.ledger, 'store', stores[1], 'store_name', store_name)
end
call('ZADD', job.unmoved, whole(now + ms), job.id)
return {name, call('HGET', job.staged, name)}
