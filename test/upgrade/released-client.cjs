// Takes the release's folder and the options of `connect`. Prints what its TypeScript client reads, as JSON.
const [release, options] = process.argv.slice(2);

async function main() {
  const client = await require(release).connect(JSON.parse(options));
  const oracle = { task: 'hello', agent: { name: 'oracle' } };
  try {
    return {
      ran: await client.run(oracle, { id: 'typescript' }),
      group: await client.runGroup({ ...oracle, n: 2 }, { id: 'typescript-group' }),
      listed: await client.list(),
      result: await client.get('tokens'),
      trajectory: await client.trajectory('tokens'),
      patch: String(await client.patch('tokens')),
      tokens: await client.tokens('tokens'),
      routedExperts: (await client.routedExperts('tokens')).toString('base64'),
    };
  } finally {
    await client.close();
  }
}

main().then((read) => console.log(JSON.stringify(read)));
