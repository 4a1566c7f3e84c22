-- How a script gets its arguments and gives its reply. script.py writes the calls of these from
-- the script's Python types. K holds the queue's fixed keys by name, and OUT a request's result key.

local call, ARGV, KEYS, tonumber = redis.call, ARGV, KEYS, tonumber  -- locals are faster
local unpack = unpack or table.unpack
local AT_ONCE = 4000  -- values for `unpack`, which fails near 8,000. Pairs stay together
local OUT = {}
local PARTITION = ARGV[1]  -- whose keys those are

local wholes = {}  -- formatting is slow, and most numbers recur
local function whole(value)
  local text = wholes[value]
  if not text then
    text = string.format('%.0f', value)
    wholes[value] = text
  end
  return text
end
local function failed(reply) return type(reply) == 'table' and reply.err ~= nil end

local function set_of(names)
  local set = {}
  for index = 1, #names do set[names[index]] = true end
  return set
end

-- A command that takes any number of values, after the words that come first.
local function call_for_all(values, command, key, word)
  for first = 1, #values, AT_ONCE do
    local last = math.min(first + AT_ONCE - 1, #values)
    if word then call(command, key, word, unpack(values, first, last)) else call(command, key, unpack(values, first, last)) end
  end
end

-- Arguments come in columns: each of these reads the next `count` values of one type.
local arg_at, key_at = 1, FIXED
local function slice(values, before, count)
  if count <= AT_ONCE then return {unpack(values, before + 1, before + count)} end
  local part = {}
  for index = 1, count do part[index] = values[before + index] end
  return part
end
local function read_texts(count)
  arg_at = arg_at + count
  return slice(ARGV, arg_at - count, count)
end
local function read_keys(count)
  key_at = key_at + count
  return slice(KEYS, key_at - count, count)
end
local function read_numbers(count)
  local values = read_texts(count)
  for index = 1, count do values[index] = tonumber(values[index]) end
  return values
end
local function read_flags(count)
  local values = read_texts(count)
  for index = 1, count do values[index] = values[index] == '1' end
  return values
end
local function read_ids(count)
  local ids, keys = read_texts(count), read_keys(count)
  for index = 1, count do OUT[ids[index]] = keys[index] end
  return ids
end
-- The names of each come first, as one text, and then the values of them all.
local function read_entries(count)
  local entries, blanks = read_texts(count), {}
  for index = 1, count do
    local names = entries[index]
    if not blanks[names] then
      blanks[names] = {}
      for name in string.gmatch(names, '%S+') do
        table.insert(blanks[names], name)
        table.insert(blanks[names], '')
      end
    end
    local fields, before = {unpack(blanks[names])}, arg_at
    for at = 1, #fields / 2 do fields[2 * at] = ARGV[before + at] end
    entries[index], arg_at = fields, before + #fields / 2
  end
  return entries
end
-- Their lengths come first, and then the items of them all.
local function read_lists(count, read_items)
  local lists, total = read_numbers(count), 0
  for index = 1, count do total = total + lists[index] end
  local items, before = ARGV, arg_at
  if read_items == read_texts then arg_at = arg_at + total else items, before = total > 0 and read_items(total) or {}, 0 end
  for index = 1, count do lists[index], before = slice(items, before, lists[index]), before + lists[index] end
  return lists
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
