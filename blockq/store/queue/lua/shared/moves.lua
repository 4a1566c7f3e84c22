-- The steps that several transitions share.

-- After this many dead workers, a block's requests become suspects, one to a block.
local SUSPECT_TRIES = 2

-- Counters and deletions are gathered here and written once, when the script ends. No sooner may
-- `submit` delete: after a command that frees memory, a full Redis would take its new requests.
local backlog, stats, unsealed_ids, uncalled_ids = {}, {}, {}, {}
local function count(tally, name, amount) tally[name] = (tally[name] or 0) + amount end
local function write_gathered()
  call_for_all(unsealed_ids, 'HDEL', K.records)
  call_for_all(unsealed_ids, 'HDEL', K.requests)
  call_for_all(unsealed_ids, 'ZREM', K.deadlines)
  call_for_all(uncalled_ids, 'HDEL', K.callers)
  for lane, amount in pairs(backlog) do
    if call('HINCRBY', K.backlog, lane, whole(amount)) <= 0 then call('HDEL', K.backlog, lane) end
    add_sealed(amount)
  end
  for name, amount in pairs(stats) do call('HINCRBY', K.stats, name, whole(amount)) end
end

local function signal(kind, value) call('XADD', K.signals, 'MAXLEN', '~', '256', '*', kind, value) end

local function release_prompt(digest)
  if call('HINCRBY', K.prompt_uses, digest, '-1') <= 0 then
    call('HDEL', K.prompt_uses, digest)
    call('HDEL', K.prompt_texts, digest)
  end
end

-- Requests ---------------------------------------------------------------------------------------

local function in_inbox(place) return #call('XRANGE', INBOX[place.priority], place.entry, place.entry) > 0 end

local function enter_inbox(request)
  local entry = call('XADD', INBOX[request.priority], '*', 'msgpack', request.packed)
  save_arrival(request.id, request.fingerprint, request.priority, entry)
end

-- Whoever acknowledges an entry first owns it.
local function leave_inbox(place, only_if_first)
  if redis.pcall('XACK', INBOX[place.priority], GROUP, place.entry) ~= 1 and only_if_first then return false end
  call('XDEL', INBOX[place.priority], place.entry)
  return true
end

-- The fingerprint in a result, if there is one. A key that no result could go to is cleared.
local function finished(id)
  local found = redis.pcall('XREVRANGE', OUT[id], '+', RESULT)
  if failed(found) or (found[1] and found[#found][1] ~= RESULT) then
    call('DEL', OUT[id])
  elseif found[1] then
    local fields = found[#found][2]
    return fields[#fields]
  end
end

-- The part after the dot is for the order of keys. A stored fingerprint without it matches any order:
-- a result does not keep its request, so nothing can add the part later.
local function same(stored, fingerprint) return stored == fingerprint or stored == string.match(fingerprint, '^[^.]*') end

-- The fingerprint of the request that has this id, at whatever stage it is.
local function known(id)
  local arrival = load_arrival(id)
  if arrival and in_inbox(arrival) then return arrival.fingerprint end
  local _, fingerprint = load_record(id)
  return fingerprint or finished(id)
end

-- From now on, no caller ends the request by giving up.
local function drop_callers(id) uncalled_ids[#uncalled_ids + 1] = id end

local function write_result(id, fingerprint, ending, lane)
  local out, fields = OUT[id], ending.fields
  fields[#fields + 1] = 'fingerprint'
  fields[#fields + 1] = fingerprint
  if failed(redis.pcall('XADD', out, RESULT, unpack(fields))) then
    if finished(id) then return end
    call('DEL', out)
    call('XADD', out, RESULT, unpack(fields))
  end
  drop_callers(id)
  call('PEXPIRE', out, whole(ending.ttl_ms))
  charge_result(id, ending, lane)
  if ending.webhook ~= '' then call('XADD', K.webhooks, '*', 'id', id, 'url', ending.webhook, 'tenant', ending.tenant) end
  count(stats, ending.status, 1)
end

local function unseal(id, record)
  ended_records[id], unsealed_ids[#unsealed_ids + 1] = true, id
  if record.prefix ~= '' then release_prompt(record.prefix) end
  count(backlog, record.lane, -1)
end

local function finish(record, fingerprint, ending)
  write_result(ending.id, fingerprint, ending, record.lane)
  unseal(ending.id, record)
end

local function unsealed()
  return call('XLEN', INBOX[1]) + call('XLEN', INBOX[2]) + call('XLEN', INBOX[3])
end
local function unfinished() return call('HLEN', K.records) + unsealed() end

-- Of this partition alone.
local OWNS_INBOXES = PARTITION == DEFAULT
local function own_unfinished() return own_sealed() + (OWNS_INBOXES and unsealed() or 0) end

-- Blocks -----------------------------------------------------------------------------------------

-- A block that has work left. One with none is deleted.
local function open_block(name)
  local block = load_block(name)
  if block and block.ids[1] then return block end
  call('HDEL', K.blocks, name)
end

-- A block that comes back is at the head of its lane, since its name is the oldest.
local function enqueue(name, block)
  save_block(name, block)
  call('ZADD', K.lanes, '0', lane_member(block.lane, name))
  -- A tenant who was away starts level with the others: absence earns no credit.
  local priority, tenant = split_lane(block.lane)
  local least = call('ZRANGE', SHARES[priority], '0', '0', 'WITHSCORES')[2]
  call('ZADD', SHARES[priority], 'NX', whole(least and least + 1 or 0), tenant)
end

local function split_into_suspects(name, block)
  call('HDEL', K.blocks, name)
  local ids = block.ids
  block.tokens, block.cost = block.tokens / #ids, block.cost / #ids
  for index, id in ipairs(ids) do
    local own, record, fingerprint = #ids > 1 and name .. '.' .. index or name, load_record(id)
    block.ids = {id}
    call('HSET', K.records, id, write_record(fingerprint, own, record.prefix, record.lane))
    save_block(own, block)
    call('ZADD', K.suspects, whole(-block.tries), own)
  end
end

-- End a claim. What is unfinished waits again, with one more try counted if its worker died.
local function hand_back(name, claim, died)
  call('HDEL', K.holders, name)
  call('ZADD', K.loads, 'XX', 'INCR', '-1', worker_of(claim))
  local block = open_block(name)
  if not block then return end
  if died then block.tries = block.tries + 1 end
  if block.tries < SUSPECT_TRIES then enqueue(name, block) else split_into_suspects(name, block) end
  signal('blocks', '')
end

-- Workers ----------------------------------------------------------------------------------------

local function claims_of(worker)
  local all, claims = call('HGETALL', K.holders), {}
  for index = 1, #all, 2 do
    if worker_of(all[index + 1]) == worker then claims[all[index]] = all[index + 1] end
  end
  return claims
end

local function renew_lease(worker, lease_ms)
  call('ZADD', K.workers, whole(now_ms() + lease_ms), worker)
  call('ZADD', K.loads, 'NX', '0', worker)
end

local function remove_worker(worker, died)
  for name, claim in pairs(claims_of(worker)) do hand_back(name, claim, died) end
  call('ZREM', K.workers, worker)
  call('ZREM', K.loads, worker)
  call('HDEL', K.roster, worker)
  call('HDEL', K.counted, worker)
end

-- Every role calls this at least once a second. A longer gap means that Redis was down or the
-- machine asleep, and then workers get time to come back before their leases count.
local function reclaim()
  local now = now_ms()
  local times = call('HMGET', K.meta, 'reclaimed_at', 'calm_until')
  call('HSET', K.meta, 'reclaimed_at', whole(now))
  if times[1] and now - times[1] > 2000 then
    call('HSET', K.meta, 'calm_until', whole(now + 3000))
  elseif now >= tonumber(times[2] or 0) then
    for _, worker in ipairs(call('ZRANGEBYSCORE', K.workers, '-inf', whole(now))) do
      remove_worker(worker, true)
      count(stats, 'leases_lost', 1)
    end
  end
end

local function live(role) return call('ZCOUNT', role, whole(now_ms()), '+inf') end

-- The queue's format. The first role to come sets it.
local function queue_format(own)
  call('HSETNX', K.meta, 'format', whole(own))
  return tonumber(call('HGET', K.meta, 'format'))
end
