-- A worker's heartbeat: check its model, renew its lease, and compare the blocks that it believes
-- it holds with those that it does. They differ after a lost lease, a dropped reply or a failover.
write_even_when_full()
local worker, lease_ms, format, info = arg(), number(), arg(), arg()
local identity, model, replace, tokenizer, digest = arg(), arg(), number() == 1, arg(), arg()

call('HSETNX', K.meta, 'format', format)
local meta = call('HMGET', K.meta, 'format', 'identity', 'model', 'tokenizer')
if tonumber(meta[1]) > tonumber(format) then return {meta[1], 'format'} end
if meta[2] ~= identity then
  if meta[2] then
    if live(K.workers) > 0 then return {meta[1], 'workers', meta[3]} end
    if unfinished() > 0 and not replace then return {meta[1], 'backlog', meta[3]} end
  end
  call('HSET', K.meta, 'identity', identity, 'model', model)
  call('HDEL', K.meta, 'tokenizer')
  call('DEL', K.tokenizer)
  meta[4] = false
end
if tokenizer ~= '' and not meta[4] then
  meta[4] = digest
  call('SET', K.tokenizer, tokenizer)
  call('HSET', K.meta, 'tokenizer', digest)
end

renew_lease(worker, lease_ms)
call('HSET', K.roster, worker, info)
count_given()
reclaim()

local held, lost = claims_of(worker), {}
for position = 0, number() - 1 do
  local name, claim = arg(), arg()
  if held[name] == claim then held[name] = nil else lost[#lost + 1] = position end
end
for name, claim in pairs(held) do hand_back(name, claim, false) end
return {meta[1], 'ok', meta[4] and 1 or 0, lost}
