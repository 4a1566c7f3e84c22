-- What every script starts with. K holds the queue's fixed keys by name.
-- A priority is 1 (interactive), 2 or 3; a lane is that digit and then a tenant.

local call = redis.call
local unpack = unpack or table.unpack
local INBOX = {K['in:interactive'], K['in'], K['in:bulk']}
local SHARES = {K['shares:interactive'], K['shares:normal'], K['shares:bulk']}
local GROUP, RESULT = 'aggregators', '1000-0'

-- After this many dead workers, a block's requests become suspects, one to a block.
local SUSPECT_TRIES = 2

local arg_at, key_at = 0, FIXED
local function arg()
  arg_at = arg_at + 1
  return ARGV[arg_at]
end
local function number() return tonumber(arg()) end
local function list()
  local count = number()
  arg_at = arg_at + count
  return {unpack(ARGV, arg_at - count + 1, arg_at)}
end
local function key()
  key_at = key_at + 1
  return KEYS[key_at]
end

local function whole(value) return string.format('%.0f', value) end
local function failed(reply) return type(reply) == 'table' and reply.err ~= nil end

local function now_us()
  local time = call('TIME')
  return time[1] * 1000000 + time[2]
end
local function now_ms() return math.floor(now_us() / 1000) end

-- At maxmemory, Redis lets a script go on writing once it has run a command that frees memory.
-- Scripts that drain the queue start with this; those that fill it do not.
local function write_even_when_full() call('HDEL', K.holders, '') end

-- Counters are summed here and written once, when the script ends.
local backlog, stats = {}, {}
local function count(tally, name, amount) tally[name] = (tally[name] or 0) + amount end
local function count_given()
  for _ = 1, number() do count(stats, arg(), number()) end
end
local function tallied(reply)
  for lane, amount in pairs(backlog) do
    if call('HINCRBY', K.backlog, lane, whole(amount)) <= 0 then call('HDEL', K.backlog, lane) end
  end
  for name, amount in pairs(stats) do call('HINCRBY', K.stats, name, whole(amount)) end
  return reply
end

local function signal(kind, value) call('XADD', K.signals, 'MAXLEN', '~', '256', '*', kind, value) end

local function release_prompt(digest)
  if call('HINCRBY', K.prompt_uses, digest, '-1') <= 0 then
    call('HDEL', K.prompt_uses, digest)
    call('HDEL', K.prompt_texts, digest)
  end
end

-- Requests ---------------------------------------------------------------------------------------

-- A request that the SDK has sent and no aggregator has sealed: fingerprint, priority, entry id.
local function arrival(id)
  local text = call('HGET', K.arrivals, id)
  if not text then return end
  local fingerprint, priority, entry = string.match(text, '^(%S+) (%d) (%S+)$')
  return fingerprint, tonumber(priority), entry
end

local function in_inbox(priority, entry) return #call('XRANGE', INBOX[priority], entry, entry) > 0 end

local function leave_inbox(priority, entry)
  redis.pcall('XACK', INBOX[priority], GROUP, entry)
  call('XDEL', INBOX[priority], entry)
end

-- A sealed request: fingerprint, block, the digest of its named prompt or '-', lane.
local function record(id)
  local text = call('HGET', K.records, id)
  if text then return string.match(text, '^(%S+) (%S+) (%S+) (.*)$') end
end

-- The fingerprint in a result, if there is one. A key that no result could go to is cleared.
local function finished(out)
  local found = redis.pcall('XREVRANGE', out, '+', RESULT)
  if failed(found) or (found[1] and found[#found][1] ~= RESULT) then
    call('DEL', out)
  elseif found[1] then
    local fields = found[#found][2]
    return fields[#fields]
  end
end

-- The fingerprint of the request that has this id, at whatever stage it is.
local function known(id, out)
  local fingerprint, priority, entry = arrival(id)
  if fingerprint and in_inbox(priority, entry) then return fingerprint end
  return record(id) or finished(out)
end

local function ending()
  local status, ttl_ms, webhook = arg(), arg(), arg()
  return {status = status, ttl_ms = ttl_ms, webhook = webhook, fields = list()}
end

local function write_result(id, out, fingerprint, result)
  local fields = result.fields
  fields[#fields + 1] = 'fingerprint'
  fields[#fields + 1] = fingerprint
  if failed(redis.pcall('XADD', out, RESULT, unpack(fields))) then
    if finished(out) then return end
    call('DEL', out)
    call('XADD', out, RESULT, unpack(fields))
  end
  call('PEXPIRE', out, result.ttl_ms)
  if result.webhook ~= '' then call('XADD', K.webhooks, '*', 'id', id, 'url', result.webhook) end
  count(stats, result.status, 1)
end

local function finish(id, out, result, fingerprint, prefix, lane)
  write_result(id, out, fingerprint, result)
  call('HDEL', K.records, id)
  call('HDEL', K.requests, id)
  call('ZREM', K.deadlines, id)
  if prefix ~= '-' then release_prompt(prefix) end
  count(backlog, lane, -1)
end

-- Blocks -----------------------------------------------------------------------------------------

local function save_block(name, block)
  local head = {whole(block.tries), block.size, whole(block.tokens), whole(block.cost), block.lane}
  call('HSET', K.blocks, name, table.concat(head, ' ') .. '\n' .. table.concat(block.ids, '\n'))
end

-- A block with only those of its requests that are unfinished. One with none is deleted.
local function load_block(name)
  local text = call('HGET', K.blocks, name)
  if not text then return end
  local tries, size, tokens, cost, lane, rest = string.match(text, '^(%d+) (%d+) (%d+) (%d+) ([^\n]*)(.*)$')
  local ids, all = {}, 0
  for id in string.gmatch(rest, '[^\n]+') do
    all = all + 1
    local _, home = record(id)
    if home == name then ids[#ids + 1] = id end
  end
  if #ids == 0 then
    call('HDEL', K.blocks, name)
    return
  end
  local left = #ids / all
  return {tries = tonumber(tries), size = size, tokens = tokens * left, cost = cost * left, lane = lane, ids = ids}
end

-- Block names rise with time, so a block that comes back is at the head of its lane.
local function enqueue(name, lane)
  call('ZADD', K.lanes, '0', lane .. '\t' .. name)
  -- A tenant who was away starts level with the others: absence earns no credit.
  local shares = SHARES[tonumber(string.sub(lane, 1, 1))]
  local least = call('ZRANGE', shares, '0', '0', 'WITHSCORES')[2]
  call('ZADD', shares, 'NX', whole(least and least + 1 or 0), string.sub(lane, 2))
end

local function worker_of(claim) return string.match(claim, '^(.*)/') end

-- End a claim. What is unfinished waits again, with one more try counted if its worker died.
local function hand_back(name, claim, died)
  call('HDEL', K.holders, name)
  call('ZADD', K.loads, 'XX', 'INCR', '-1', worker_of(claim))
  local block = load_block(name)
  if not block then return end
  if died then block.tries = block.tries + 1 end
  if block.tries < SUSPECT_TRIES then
    save_block(name, block)
    enqueue(name, block.lane)
  else
    call('HDEL', K.blocks, name)
    local ids = block.ids
    block.tokens, block.cost = block.tokens / #ids, block.cost / #ids
    for index, id in ipairs(ids) do
      local single = #ids > 1 and name .. '.' .. index or name
      local fingerprint, _, prefix, lane = record(id)
      call('HSET', K.records, id, table.concat({fingerprint, single, prefix, lane}, ' '))
      block.ids = {id}
      save_block(single, block)
      call('ZADD', K.suspects, whole(-block.tries), single)
    end
  end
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

local function retire(worker, died)
  for name, claim in pairs(claims_of(worker)) do hand_back(name, claim, died) end
  call('ZREM', K.workers, worker)
  call('ZREM', K.loads, worker)
  call('HDEL', K.roster, worker)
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
      retire(worker, true)
      count(stats, 'leases_lost', 1)
    end
  end
end

local function live(role) return call('ZCOUNT', role, whole(now_ms()), '+inf') end

local function unfinished()
  local total = call('HLEN', K.records)
  for _, inbox in ipairs(INBOX) do total = total + call('XLEN', inbox) end
  return total
end
