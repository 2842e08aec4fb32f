// The client is an ES module, which Node can require and Jest cannot. So Node's own loader is asked.
const { createRequire } = require('node:vm').runInThisContext('process').getBuiltinModule('node:module');

module.exports = { __esModule: true, ...createRequire(__filename)('@kubernetes/client-node') };
