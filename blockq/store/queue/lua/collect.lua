-- Deliver inbox entries to an aggregator, within a number and a size. An entry over the limit is
-- cut down to its id. Entries that a dead aggregator left come first, and so do the caller's own
-- when it holds none, as after a dropped reply.
write_even_when_full()
local SLICE = 16  -- at most. Entries have no known size before they are read, so slices start small
local entries, delivered, cuts, tails = {{}, {}, {}}, 0, {}, {}

local function cut(priority, entry, size)
  local fields, largest, id = entry[2], 2, {}
  for index = 2, #fields, 2 do
    if #fields[index] > #fields[largest] then largest = index end
    if fields[index - 1] == 'id' and #fields[index] < 1024 then id = {'id', fields[index]} end
  end
  entry[2] = id
  cuts[#cuts + 1] = {priority = priority, position = #entries[priority], size = size, largest_field = string.sub(fields[largest - 1], 1, 64)}
end

local function deliver(priority, entry)
  local fields, size, own = entry[2], 0, entries[priority]
  for index = 1, #fields do size = size + #fields[index] end
  if size > entry_bytes + 64 then cut(priority, entry, size) end
  own[#own + 1], delivered, budget = entry, delivered + 1, budget - size
end

local function take_over(priority, inbox)
  for _, holder in ipairs(redis.pcall('XPENDING', inbox, GROUP)[4] or {}) do
    local name = holder[1]
    local dead = tonumber(call('ZSCORE', K.aggregators, name) or 0) < now_ms()
    if (name == consumer and holds_nothing) or (name ~= consumer and dead) then
      for _, pending in ipairs(call('XPENDING', inbox, GROUP, '-', '+', whole(wanted), name)) do
        if delivered >= wanted or budget <= 0 then return end
        local entry = call('XCLAIM', inbox, GROUP, consumer, '0', pending[1])[1]
        if entry and entry[2] then deliver(priority, entry) else leave_inbox({priority = priority, entry = pending[1]}) end
      end
    end
  end
end

local function read(priority, inbox, most)
  while delivered < most and budget > 0 do
    local slice = whole(math.min(SLICE, delivered + 1, most - delivered))
    local reply = redis.pcall('XREADGROUP', 'GROUP', GROUP, consumer, 'COUNT', slice, 'STREAMS', inbox, '>')
    if failed(reply) then
      call('XGROUP', 'CREATE', inbox, GROUP, '0', 'MKSTREAM')
    elseif reply and reply[1] then
      for _, entry in ipairs(reply[1][2]) do deliver(priority, entry) end
    else
      return
    end
  end
end

local filled = {}
for priority, inbox in ipairs(INBOX) do
  filled[priority] = call('XLEN', inbox) > 0
  take_over(priority, inbox)
end
-- Bulk gets a sixteenth first, so that a flood of the others cannot keep it out.
if filled[3] then read(3, INBOX[3], delivered + math.floor((wanted - delivered) / 16)) end
for priority, inbox in ipairs(INBOX) do
  if filled[priority] then read(priority, inbox, wanted) end
  -- With nothing to deliver, the aggregator blocks until an entry follows the last that is there.
  local last = delivered == 0 and filled[priority] and call('XREVRANGE', inbox, '+', '-', 'COUNT', '1')[1]
  tails[priority] = last and last[1] or '0-0'
end
local states = write_list(partitions, function(keys)
  local idle = call('ZCARD', keys.lanes) == 0 and call('ZCOUNT', keys.loads, '0', '0') > 0
  return {worker_is_idle = idle, tokenizer = call('HGET', keys.meta, 'tokenizer')}
end)
return {
  entries = entries, cuts = cuts, tails = tails, more = delivered >= wanted or budget <= 0,
  partitions = states, models = delivered > 0 and call('HGETALL', K.models),
}
