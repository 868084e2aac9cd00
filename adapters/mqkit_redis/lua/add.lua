-- Adds entries to streams. If the delay keys are given, entries with a delay go to `delayed`.
-- KEYS: streams, then optionally delayed, due, wakeup
-- ARGV: number of streams, then for each entry: which stream, delay or '', n, n names and values

local args, streams = ARGV, tonumber(ARGV[1])
local delayed, due, wakeup = unpack(KEYS, streams + 1, streams + 3)
for i = 1, streams do require_stream(KEYS[i]) end

local now = get_time_ms() + 1 -- Rounded up, so that no entry is due early.
local index = 2
while index <= #args do
  local delay, last = args[index + 1], index + 2 + args[index + 2]
  if delayed and delay ~= '' then
    call('ZADD', due, now + delay, call('XADD', delayed, '*', unpack(args, index + 3, last)))
  else
    call('XADD', KEYS[tonumber(args[index])], '*', unpack(args, index + 3, last))
  end
  index = last + 1
end
if wakeup then wake_consumers(wakeup) end
