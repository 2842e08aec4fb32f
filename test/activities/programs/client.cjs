// What the tests' own programs are handed. They run in a local sandbox, which has this machine's Node.
const { execSync } = require('node:child_process');
const { setTimeout: sleep } = require('node:timers/promises');

async function post(path, body, { headers, ...more } = {}) {
  const response = await fetch(process.env.OPENAI_BASE_URL + path, {
    method: 'POST',
    headers: { authorization: `Bearer ${process.env.OPENAI_API_KEY}`, ...headers },
    body: typeof body === 'string' ? body : JSON.stringify(body),
    ...more,
  });
  return { status: response.status, text: await response.text() };
}

const tools = [{ type: 'function', function: { name: 'bash', parameters: { type: 'object' } } }];
const user = (content) => ({ role: 'user', content });
const sh = (command) => execSync(command, { shell: 'bash' }).toString();

/** Gives the reply. */
async function ask(messages, more = { tools }, options = {}) {
  const { status, text } = await post('/chat/completions', { model: 'any', messages, ...more }, options);
  if (status !== 200) throw new Error(`${status} ${text}`);
  return JSON.parse(text).choices[0].message;
}

/** Runs a reply's calls, and gives the answers. */
const act = (reply) =>
  (reply.tool_calls ?? []).map(({ id, function: call }) => ({
    role: 'tool',
    tool_call_id: id,
    content: sh(JSON.parse(call.arguments).command),
  }));

/** Goes on until a reply has no call. */
async function loop(messages = [user('Work.')]) {
  do {
    const reply = await ask(messages);
    messages.push(reply, ...act(reply));
  } while (messages.at(-1).role === 'tool');
  return messages;
}

exports.run = async (main) =>
  console.log(JSON.stringify((await main({ post, ask, act, loop, tools, user, sh, sleep })) ?? null));
