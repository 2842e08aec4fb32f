#!/usr/bin/env bash
# Installs the committed tree outside the checkout in each way that users do, and runs a trial through each install.
set -euo pipefail
repo=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
source=git+file://$repo
commit=$(git -C "$repo" rev-parse HEAD)
dir=$(mktemp -d)
trap '[[ ! ${server-} ]] || { kill "$server"; wait "$server"; }; rm -rf "$dir"' EXIT
export TRIALFLOW_DATA_DIR=$dir/data

check_npm() {
  echo "npm install $2, on Node $(node --version)" >&2
  mkdir "$dir/$1" && cd "$dir/$1"
  echo '{"private": true}' >package.json
  npm install --no-audit --no-fund --loglevel=error "$2" typescript@6.0 @types/node@20
  npx trialflow run node_modules/trialflow/examples/tasks/slugify --agent oracle --sandbox local --json | grep '"reward":1,' >/dev/null
  # Later releases of the S3 SDK, and of its parts, need Node 22. So an install must have the locked ones, and hear no warning.
  node - "$repo/package-lock.json" 2>warnings <<'JS' || { cat warnings >&2 && false; }
const locked = Object.entries(require(process.argv[2]).packages).filter(([path]) => /@(aws-sdk|smithy)\//.test(path));
for (const [path, { version }] of locked)
  require('node:assert').equal(require(`./node_modules/trialflow/${path}/package.json`).version, version, path);
new (require('./node_modules/trialflow/dist/store/s3.js').S3Store)('s3://unused');
JS
  [[ ! -s warnings ]] || { cat warnings >&2 && false; }
  cat >use.mts <<'TS'
import { connect, type TrialResult } from 'trialflow';
const client = await connect();
const result: TrialResult = await client.run({ task: 'slugify', agent: { name: 'oracle' } });
// @ts-expect-error The types are real, so a reward may be null.
const reward: number = result.reward;
await client.close();
if (reward !== 1) throw new Error(JSON.stringify(result));
TS
  npx tsc --strict --module node20 --types node use.mts
}

check_pip() {
  echo "pip install $2" >&2
  python3 -m venv "$dir/$1"
  "$dir/$1/bin/pip" install --quiet --disable-pip-version-check "$2"
  "$dir/$1/bin/python" -c "
import importlib.resources, trialflow
assert (importlib.resources.files('trialflow') / 'py.typed').is_file()
assert trialflow.Client('$url').run({'task': 'slugify', 'agent': {'name': 'oracle'}}).reward == 1"
}

cd "$repo"
node scripts/setup.mjs
archive=$dir/$(npm pack --ignore-scripts --silent --pack-destination "$dir" | tail -n 1)
check_npm packed "$archive"
# The folder of another Node's programs.
[[ ! ${TRIALFLOW_TEST_OTHER_NODE-} ]] || PATH=$TRIALFLOW_TEST_OTHER_NODE:$PATH check_npm other-node "$archive"
check_npm cloned "$source#$commit"

node_modules/.bin/trialflow serve --port 0 --sandbox local --tasks-dir node_modules/trialflow/examples/tasks 2>"$dir/log" &
server=$!
node use.mjs
until url=$(grep 'gateway ready' "$dir/log" | grep -o 'http://[^"]*' | head -n 1); do kill -0 "$server" && sleep 0.2; done

python3 -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$dir" "$repo/python"
check_pip wheel "$(echo "$dir"/trialflow-*.whl)"
check_pip from-git "$source@$commit#subdirectory=python"
echo 'Every install works.'
