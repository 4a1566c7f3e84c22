-- How a script gets its arguments and gives its reply. script.py writes the calls of these from
-- the script's Python types. K holds the queue's fixed keys by name, and OUT a request's result key.

local call, ARGV, KEYS, tonumber = redis.call, ARGV, KEYS, tonumber  -- locals are faster
local unpack = unpack or table.unpack
local OUT = {}
local PARTITION = ARGV[1]  -- whose keys those are

local wholes = {}  -- formatting is slow, and most numbers recur
local function whole(value)
  wholes[value] = wholes[value] or string.format('%.0f', value)
  return wholes[value]
end
local function failed(reply) return type(reply) == 'table' and reply.err ~= nil end

local arg_at, key_at = 1, FIXED
local function read_text()
  arg_at = arg_at + 1
  return ARGV[arg_at]
end
local function read_number()
  arg_at = arg_at + 1
  return tonumber(ARGV[arg_at])
end
local function read_texts()
  local count = read_number()
  arg_at = arg_at + count
  return {unpack(ARGV, arg_at - count + 1, arg_at)}
end
local function read_list(read_item)
  local items = {}
  for index = 1, read_number() do items[index] = read_item() end
  return items
end
local function read_key()
  key_at = key_at + 1
  return KEYS[key_at]
end
local function read_id()
  arg_at, key_at = arg_at + 1, key_at + 1
  OUT[ARGV[arg_at]] = KEYS[key_at]
  return ARGV[arg_at]
end
local function write_list(items, write_item)
  local written = {}
  for index, item in ipairs(items or {}) do written[index] = write_item(item) end
  return written
end

local function now_us()
  local time = call('TIME')
  return time[1] * 1000000 + time[2]
end
local function now_ms() return math.floor(now_us() / 1000) end

-- At maxmemory, Redis lets a script go on writing once it has run a command that frees memory.
-- Scripts that drain the queue start with this; those that fill it do not.
local function write_even_when_full() call('HDEL', K.holders, '') end
