local BLOCKS_OPENED, PAYLOAD_BYTES = 64, 262144

local function some_of(hash)
  if call('HLEN', hash) <= most then return call('HGETALL', hash) end
  return call('HSCAN', hash, '0', 'COUNT', whole(most))[2]
end

-- The oldest requests of a priority are in the first block of a lane, or in a block that has left
-- its lane. Each candidate is a block's name, and its lane if more blocks may follow it there.
local candidates = {{}, {}, {}}
local function add_next_in_lane(lane, after)
  local name = next_in_lane(lane, after)
  if name then candidates[split_lane(lane)][name] = lane end
end
local function add_block(name)
  local lane = lane_of_block(name)
  if lane then candidates[split_lane(lane)][name] = '' end
end

local lanes, counts, held = {}, some_of(K.backlog), some_of(K.holders)
for index = 1, #counts, 2 do
  local priority, tenant = split_lane(counts[index])
  lanes[#lanes + 1] = {priority = priority, tenant = tenant, requests = tonumber(counts[index + 1])}
  add_next_in_lane(counts[index])
end
for index = 1, #held, 2 do add_block(held[index]) end
for _, name in ipairs(call('ZRANGE', K.suspects, '0', whole(most))) do add_block(name) end

local function unfinished_payloads(name)
  local payloads, size = {}, 0
  for index, id in ipairs((load_block(name) or {ids = {}}).ids) do
    payloads[index] = call('HGET', K.requests, id) or ''
    size = size + #payloads[index]
    if size > PAYLOAD_BYTES then break end
  end
  return payloads
end

-- A block whose requests were all cancelled stays in its lane until a worker comes to it.
local function oldest_payloads(priority)
  for _ = 1, BLOCKS_OPENED do
    local first, number_of_first
    for name in pairs(candidates[priority]) do
      if not first or tonumber(name) < number_of_first then first, number_of_first = name, tonumber(name) end
    end
    if not first then return end
    local payloads, lane = unfinished_payloads(first), candidates[priority][first]
    if #payloads > 0 then return payloads end
    candidates[priority][first] = nil
    if lane ~= '' then add_next_in_lane(lane, first) end
  end
end

local priorities = {}
for priority, inbox in ipairs(INBOX) do
  local head = OWNS_INBOXES and call('XRANGE', inbox, '-', '+', 'COUNT', '1')[1]
  priorities[priority] = {unsealed = head and call('XLEN', inbox), first_entry = head and head[1], oldest_payloads = oldest_payloads(priority)}
end

local meta = call('HMGET', K.meta, 'format', 'max_backlog')
return {
  now_ms = now_ms(), priorities = priorities, lanes = lanes, stats = call('HGETALL', K.stats),
  format = tonumber(meta[1] or 0), max_backlog = tonumber(meta[2] or 0),
  sealed = own_sealed(), waiting_blocks = call('ZCARD', K.lanes) + call('ZCARD', K.suspects),
  held_blocks = call('HLEN', K.holders), dead_letters = call('HLEN', K.dead),
}
