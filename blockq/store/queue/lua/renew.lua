-- What a worker believes it holds is wrong after a lost lease, a dropped reply or a failover.
write_even_when_full()
local reply = {format = queue_format(format), lost = {}}
if reply.format > format then return reply end

local meta = call('HMGET', K.meta, 'identity', 'model')
if meta[1] ~= served.identity then
  if meta[1] then
    reply.model = meta[2]
    reply.refusal = live(K.workers) > 0 and 'workers' or own_unfinished() > 0 and not served.replace and 'backlog'
    if reply.refusal then return reply end
  end
  call('HSET', K.meta, 'identity', served.identity, 'model', served.model)
  call('HDEL', K.meta, 'tokenizer')
  call('DEL', K.tokenizer, K.offers)
end
if served.tokenizer ~= '' and call('HSETNX', K.meta, 'tokenizer', served.tokenizer_digest) == 1 then
  call('SET', K.tokenizer, served.tokenizer)
end
reply.has_tokenizer = call('HEXISTS', K.meta, 'tokenizer') == 1

renew_lease(worker, lease_ms)
call('HSET', K.roster, worker, report)
-- The worker gives its totals, so a repeat adds nothing. `counted` has what was added before.
-- A worker's first totals, and those after a lost lease, only say where counting starts.
local counted = load_counted(worker)
for _, total in ipairs(totals) do
  count(stats, total.name, total.amount - (counted[total.name] or total.amount))
end
save_counted(worker, totals)
reclaim()

-- The catalog has what the present workers offer. It keeps that when the last of them leaves.
local function publish_offers()
  local present, offers, seen = {}, {}, {}
  for _, name in ipairs(call('HKEYS', K.offers)) do
    if call('ZSCORE', K.workers, name) then table.insert(present, load_offer(name)) else call('HDEL', K.offers, name) end
  end
  table.sort(present, function(one, other) return one.since_us > other.since_us end)
  for _, each in ipairs(present) do
    if not seen[each.offer] then table.insert(offers, each.offer) end
    seen[each.offer] = true
  end
  save_model(offers)
  call('HSET', K.meta, 'model', served.model)  -- the same weights may have come under another name
end
local new = (load_offer(worker) or {}).offer ~= served.offer
if new then save_offer(worker, now_us(), served.offer) end
if new or call('HLEN', K.offers) ~= call('ZCARD', K.workers) or call('HEXISTS', K.models, PARTITION) == 0 then publish_offers() end

local held = claims_of(worker)
for position, own in ipairs(holds) do
  if held[own.block] == own.claim then held[own.block] = nil else table.insert(reply.lost, position - 1) end
end
for name, claim in pairs(held) do hand_back(name, claim, false) end
return reply
