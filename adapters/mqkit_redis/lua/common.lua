-- Prefix of every script.

local call = redis.call
local CONSUMER_PREFIX = 'mqkit-' -- Starts the name of each consumer that mqkit creates.
local CHUNK_SIZE = 1000 -- `unpack` returns at most 8,000 values.

local function get_time_ms()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function raise_error(code, text)
  error({err = code .. ' ' .. text})
end

-- Converts {name, value, ...} to {name = value, ...}.
local function to_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function is_mqkit_consumer(consumer)
  return consumer:sub(1, #CONSUMER_PREFIX) == CONSUMER_PREFIX
end

local function require_stream(stream)
  if call('EXISTS', stream) == 0 then raise_error('MISSING', 'the stream "' .. stream .. '"') end
end

local function find_group(stream, name)
  if call('EXISTS', stream) == 0 then return nil end
  for _, flat in ipairs(call('XINFO', 'GROUPS', stream)) do
    if flat[2] == name then return to_table(flat) end
  end
end

local function require_group(stream, name)
  return find_group(stream, name)
    or raise_error('MISSING', 'the group "' .. name .. '" of the stream "' .. stream .. '"')
end

local function wake_consumers(wakeup)
  call('XADD', wakeup, 'NOMKSTREAM', 'MAXLEN', 1, '*', 'ring', '')
end
